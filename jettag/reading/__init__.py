"""Read `Jets` from files and arrays.

`layouts` proposes known formats from column names. `detection` resolves the layout, padding and labels of one
file. `decoding` turns blocks of rows into jets, which `validation` checks. `reader` runs these steps.
"""
