"""What the check changes in each of its runs, so that a script needs no edits.

The changes last as long as the process, which runs one training. Each reports when it takes effect.
"""
