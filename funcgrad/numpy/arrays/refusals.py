"""The reasons and repairs that errors give for the parts of NumPy that are not followed."""

_REASONS = {
    "It reads or writes raw memory or files, which hold no derivative. Do that outside the transform.": (
        "np.save np.savez np.savez_compressed np.savetxt np.loadtxt np.genfromtxt np.fromfile np.frombuffer "
        "np.fromstring .byteswap .ctypes .data .dump .dumps .getfield .setfield .tobytes .tofile .tostring"
    ),
    "A traced array has no memory of its own to describe. Decide that from the plain arguments.": (
        "np.shares_memory .base .setflags .strides"
    ),
    "A traced array cannot change size in place. Use np.resize.": ".resize",
    "Its `like=` argument is not followed. Use np.zeros_like(x, shape=...) and its kin, or funcgrad.numpy.": (
        "np.arange np.array np.asanyarray np.asarray np.ascontiguousarray np.asfortranarray np.empty np.eye np.full "
        "np.fromfunction np.fromiter np.identity np.ones np.require np.tri np.zeros"
    ),
    "NumPy has deprecated or removed it. Use np.isin, x[i] = value, np.ptp or x.astype.": (
        "np.in1d .itemset .ptp .newbyteorder"
    ),
    "It works on dates, and only numbers are traced.": (
        "np.busday_count np.busday_offset np.datetime_as_string np.is_busday np.isnat"
    ),
}
_BY_NAME = {name: reason for reason, names in _REASONS.items() for name in names.split()}
_BY_MODULE = {
    "np.polynomial.": "Write the polynomial with np.polyval, or as a sum of powers.",
    "np.lib.recfunctions.": "It works on structured arrays, and only numbers are traced. Use a dict of arrays.",
    **dict.fromkeys(("np.strings.", "np.char."), "It works on text, and only numbers are traced."),
}


def reason_for(name: str) -> str | None:
    """`name` is a function's, as in "np.save", or an ndarray attribute's, as in ".tobytes"."""
    return _BY_NAME.get(name) or next((why for module, why in _BY_MODULE.items() if name.startswith(module)), None)
