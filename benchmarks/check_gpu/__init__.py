"""``make check-gpu``: the shipped jobs under each strategy and precision, compared with one plain process.

rows.py        what is checked, and with which tolerance
jobs.py        the jobs, small and with no download
by_hand.py     the plain PyTorch loop that gives the expected weights, and the step times to compare with
rank.py        what each rank does for a row
supervisor.py  starts the ranks, and replaces them after a row that has failed or hangs
"""
