"""The mathematics: functions in `keras.ops` from state and gradient to new state.

Nothing here assigns a variable, branches on a value in Python, or needs float64.
"""
