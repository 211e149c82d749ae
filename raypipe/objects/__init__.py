"""Objects: rows that a program holds, such as a `datasets.Dataset`, a data frame or a list of dicts.

`data` is the value of a source's setting of that name. `rows` gives any run of an object's rows as an Arrow table, and
`content` tells what they hold. No library is imported to recognise its objects, as a program that has one has done so.
"""
