"""How a model is spread over devices. Nothing here knows Lightning's loops, or any model or data set of ours.

``Layout`` says what is wanted, ``Mesh`` connects the ranks, ``planning`` makes a ``Plan``, ``placement`` applies it to
the module, ``batches`` gives each rank its share with a ``Step``, and ``execution`` runs that step.
"""
