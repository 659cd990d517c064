"""`experiment=harden`: three ordinary runs in one folder.

`before/` is a test of the given weights, and `training/` a training without a test. The folder
itself is the test of the weights that the training chose, so its checkpoint, its results and the
exported detector are all of the same weights. Each run resumes as any other does.
"""
