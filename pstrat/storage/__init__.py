"""A fit as one netCDF file of arrays and JSON metadata. No content of a file is executed.

`docs/format.md` specifies the schema. Every key is a string literal, so that renaming a class or
an attribute changes no file.
"""
