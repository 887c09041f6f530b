"""What the name of each fill stands for, in the words of a report."""

from jaxval.core.dtypes import QUANTIZED

_ANY = {
    "given": "your own arrays",
    "acl": "uniform values in Arm Compute Library's range",
    "acl-2": "uniform values, under Arm Compute Library's second quantization",
    "last": "negative values, with the winner at the end of each row",
    "tied": "negative values, with several equal winners in each row",
    "close": "values that differ only in their last bits",
    "pairs": "special values and limits, paired with each other",
    "zeros": "ordinary values with zeros among them",
    "midpoints": "values at and beside the ties of the output's dtype",
    "coarse": "ordinary values, under an output scale that leaves few codes",
    "saturating": "ordinary values, under an output scale that many results exceed",
}
_FLOATS = {
    "normal": "random values of moderate size",
    "positive": "positive values of about one size",
    "negative": "negative values only",
    "offset": "small variations on a large mean",
    "sparse": "mostly zeros, so that sums are short",
    "sparse_weights": "weights that are mostly zeros, so that sums are short",
    "integers": "small whole numbers, so that sums are exact",
    "cancelling": "large whole numbers whose sums are exact and cancel",
    "large": "values as large as the sums can take",
    "large_weights": "weights as large as the sums can take",
    "tiny": "values just above underflow",
    "subnormal": "subnormal values, and the smallest normal ones",
    "binades": "values of every magnitude",
    "spikes": "ordinary values with a few huge ones",
    "limits": "values near the largest finite one",
    "nan": "ordinary values with NaN among them",
    "skipped_nan": "NaN among the inputs, and weights that are mostly zeros",
    "infinite": "ordinary values with infinities among them",
    "special": "ordinary values with both zeros, infinities, NaN and limits among them",
    "special_weights": "infinities among the weights, and inputs that are mostly zeros",
    "span": "uniform values over the range in which the operator varies",
    "moderate": "magnitudes from 2^-14 to 2^26",
    "ties": "halves, whole numbers and their neighbours",
    "near_one": "values close to 1",
    "landmarks": "values near zero crossings, overflow and underflow",
    "peaks": "scores near -150, with a few near zero in each row",
    "masked": "scores with a run of -inf at the start of each row",
    "flat": "scores that are nearly equal",
    "wide": "values that differ widely within a row",
    "distant": "scores near -20,000",
    "rising": "scores that rise along each row",
    "faint": "values so small that epsilon matters",
    "rows": "rows that each have a scale and a mean of their own",
}
_CODES = {
    "uniform": "random codes over the whole range",
    "centered": "codes around a central zero point, with a power of two as the scale",
    "same": "random codes, with the output quantized as the input",
    "shifted": "random codes, with the input's scale and another zero point for the output",
    "ties": "codes and scales that put results on ties",
    "narrow": "codes within 3 of the zero point",
    "sparse": "mostly the zero point, so that sums are short",
    "high": "the highest codes, with a low zero point",
    "low": "the lowest codes, with a high zero point",
    "extremes": "the lowest and the highest code only",
    "outside": "a zero point outside the range of the codes",
    "overflowing": "an output scale that takes results past 16 bits",
    "cancelling": "sums far past 2^24, which the bias cancels",
    "large_bias": "a bias near the limits of int32",
}
_INTEGERS = {
    "uniform": "random integers over the whole range",
    "small": "integers from -9 to 9",
    "limits": "the limits of this type and of narrower ones",
}


def meaning(fill: str, dtype: str) -> str:
    """Empty for a fill that only a user's own operator has."""
    own = _CODES if dtype in QUANTIZED else _FLOATS if "float" in dtype else _INTEGERS
    return own.get(fill) or _ANY.get(fill, "")
