"""Arrays on a device, such as CuPy's. The rest of funcgrad reaches this package through `core/placement.py`.

The exception is `workarounds.py`, from which primitives take their `on_device` rules.
"""
