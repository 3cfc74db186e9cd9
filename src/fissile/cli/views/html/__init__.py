"""A plan as one page that needs nothing else.

`steps`, `arena` and `budgets` say what there is to see, as data. `page` joins that to the scripts
and the style in `assets/`, which draw it.
"""
