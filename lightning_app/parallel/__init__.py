"""How a model is spread over devices. Nothing here knows Lightning's loops, or any model or data set of ours.

``Layout`` says what is wanted, ``Mesh`` connects the ranks, and ``parallelize`` applies a ``Plan`` to the module.
``batch`` owns which samples a rank has, ``sharding`` where a weight is, and ``pipeline`` the routes between stages.
"""
