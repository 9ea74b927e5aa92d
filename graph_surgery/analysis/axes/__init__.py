"""Static axis analysis: which axis of each tensor indexes rows, and whether rows mix.

`propagate.AxisAnalysis` is the entry point, and `facts` defines what it says about a tensor.
"""
