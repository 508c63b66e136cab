"""Tells whether a version's logged inputs and outputs still look like its reference data.

`reference` finds or replaces a version's `profiles`. `columns` chooses what to compare in each
column, `tallies` counts the logged values, `shifts` scores the differences, and `comparison` judges
them. `report` does all that for a period of the log. `monitor` repeats it in the background and
announces changes, and `watch` reads what it found.
"""
