"""Exponential, logarithm and gamma functions as vector arithmetic.

Scalar calls to the C library are most of the cost of many likelihoods. These functions match it
to a few ulps, and at special values except for the sign of a power of −0. Near their zeros, the
gamma functions have an absolute error of about 1e-14.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from pymc_vb.density import lanes
from pymc_vb.density.lanes import Lanes, select_lanes, select_rare_lanes

_LOG_GAMMA_TABLE = special.gammaln(np.arange(1024))  # 8 kB, which stays in cache

_LN2_HIGH = 0.6931471803691238  # has trailing zero bits, so its product with an exponent is exact
_LN2_LOW = 1.9082149292705877e-10  # log 2 − _LN2_HIGH
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_STIRLING_SERIES = tuple(b / (n * (n - 1)) for n, b in _BERNOULLI.items())
_DIGAMMA_SERIES = tuple(b / n for n, b in _BERNOULLI.items())
_HALF_LOG_2PI = math.log(2 * math.pi) / 2
_ROOT_HALF_BITS = int(np.float64(0.5**0.5).view(np.int64))
MAX_UNDERFLOWING_EXPONENT = -745.1332191019412  # the largest x for which eˣ rounds to 0
_EXPONENT_BIAS = 1023
_ROUNDER = 1.5 * 2.0**52  # adding it rounds to an integer, which is then in the low bits


def _economise_series(series: list[float], domain: tuple[float, float], count: int) -> list[float]:
    """Return `count` coefficients that nearly minimise the error from `series` on `domain`."""
    tail = Polynomial([0.0] * count + series[count:]).convert(domain, Chebyshev).truncate(count)
    return np.add(tail.convert(kind=Polynomial).coef, series[:count]).tolist()


#: (eʳ − 1 − r) / r² for |r| ≤ log 2 / 2, and (2 atanh(s) / s − 2) / s² in s² for |s| ≤ 3 − 2 √2.
_EXP_SERIES = _economise_series([1 / math.factorial(n) for n in range(2, 16)], (-0.35, 0.35), 10)
_ATANH_SERIES = _economise_series([2 / n for n in range(3, 27, 2)], (0.0, 0.0295), 7)


def _evaluate_polynomial(coefficients: Sequence[float], x: Lanes) -> Lanes:
    """Return the polynomial with ascending `coefficients` by Estrin's scheme, for low latency."""
    terms = [x.wrap_value(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [high * x + low for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _compute_power_of_two(rounded: Lanes) -> Lanes:
    """Return 2ᵏ, where `rounded` is k + `_ROUNDER`."""
    return ((rounded.reinterpret_bits("int64") + _EXPONENT_BIAS) << 52).reinterpret_bits("float64")


def compute_exp(x: Lanes) -> Lanes:
    """Return exp(`x`) = 2ᵏ eʳ with |r| ≤ log 2 / 2, by Taylor series."""
    x = select_lanes(x < -746.0, -746.0, x)
    x = select_lanes(x > 710.0, 710.0, x)
    k = (x * (1 / math.log(2)) + _ROUNDER) - _ROUNDER
    r = (x - k * _LN2_HIGH) - k * _LN2_LOW
    series = 1.0 + (r + r * r * _evaluate_polynomial(_EXP_SERIES, r))
    half = k * 0.5 + _ROUNDER  # two factors cover subnormal results and overflow
    return (
        series
        * _compute_power_of_two(half)
        * _compute_power_of_two(k - (half - _ROUNDER) + _ROUNDER)
    )


def _compute_normal_log(x: Lanes, correction: Lanes | float, scale: Lanes | float = 0.0) -> Lanes:
    """Return log(x / 2^`scale`) + `correction` for a positive, finite and normal `x`."""
    bits = x.reinterpret_bits("int64")
    exponent = (bits + ((_EXPONENT_BIAS << 52) - _ROOT_HALF_BITS)) >> 52
    f = (bits - ((exponent - _EXPONENT_BIAS) << 52)).reinterpret_bits("float64") - 1.0
    rounded = (exponent | x.wrap_value(_ROUNDER).reinterpret_bits("int64")).reinterpret_bits(
        "float64"
    )
    return _compute_reduced_log(rounded - (_ROUNDER + _EXPONENT_BIAS) - scale, f, correction)


def _compute_reduced_log(k: Lanes, f: Lanes, correction: Lanes | float = -0.0) -> Lanes:
    """Return log(2ᵏ (1 + f)) + `correction` for √½ ≤ 1 + f ≤ √2, by the series of atanh."""
    s = f / (2.0 + f)
    series = _evaluate_polynomial(_ATANH_SERIES, s * s) * (s * s)
    return k * _LN2_HIGH + (f - (s * (f - series) - (k * _LN2_LOW + correction)))


def _replace_special_logs(x: Lanes, result: Lanes) -> Lanes:
    special_value = select_lanes(
        x.compare_lanes("==", 0.0), -np.inf, select_lanes(x > 0.0, x, np.nan)
    )
    return select_lanes((x > 0.0) & (x < np.inf), result, special_value)


def compute_log(x: Lanes) -> Lanes:
    """Return the natural logarithm of `x`."""
    is_tiny = x < 1e-300
    result = _compute_normal_log(
        select_lanes(is_tiny, x * 2.0**64, x), 0.0, select_lanes(is_tiny, 64.0, 0.0)
    )
    return _replace_special_logs(x, result)


def compute_log1p(x: Lanes) -> Lanes:
    """Return log(1 + `x`), corrected for the rounding error of the sum."""
    total = 1.0 + x
    correction = (x - (total - 1.0)) * (1.0 / total)  # the reciprocal is shared with a sigmoid
    return _replace_special_logs(total, _compute_normal_log(total, correction))


def compute_unit_log1p(x: Lanes) -> Lanes:
    """Return log(1 + `x`) for 0 ≤ `x` ≤ 1, a range with no special values."""
    is_large = x > math.sqrt(2) - 1
    return _compute_reduced_log(
        select_lanes(is_large, 1.0, 0.0), select_lanes(is_large, 0.5 * x - 0.5, x)
    )


def compute_expm1(x: Lanes) -> Lanes:
    """Return exp(`x`) − 1. Near 0, Kahan's method cancels the rounding error of the exponential."""
    exponential = compute_exp(x)
    ratio = (exponential - 1.0) * x / _compute_normal_log(exponential, 0.0)
    return select_lanes(
        abs(x) < 1.0,
        select_lanes(exponential.compare_lanes("==", 1.0), x, ratio),
        exponential - 1.0,
    )


def _shift_argument(x: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return x + 10, p = x (x + 1) … (x + 9) and dp/dx if `x` < 10, and otherwise x, 1 and 0."""
    product, derivative, is_small = x, x.wrap_value(1.0), x < 10.0
    for k in range(1, 10):
        product, derivative = product * (x + k), derivative * (x + k) + product
    return (
        select_lanes(is_small, x + 10, x),
        select_lanes(is_small, product, 1),
        select_lanes(is_small, derivative, 0),
    )


def _compute_stirling_series(x: Lanes) -> Lanes:
    inverse = 1.0 / x
    series = _evaluate_polynomial(_STIRLING_SERIES, inverse * inverse) * inverse
    return (x - 0.5) * (_compute_normal_log(x, 0.0) - 1.0) + (_HALF_LOG_2PI - 0.5) + series


def compute_gammaln(x: Lanes) -> Lanes:
    """Return log Γ(`x`), by Stirling's series for a finite `x` > 0."""
    z, product, _ = _shift_argument(x)
    result = _compute_stirling_series(z) - compute_log(product)
    return select_rare_lanes(
        ~((x > 0.0) & (x < np.inf)), lambda: lanes.call_libm("lgamma", x), result
    )


def compute_integer_gammaln(x: Lanes) -> Lanes:
    """Return log Γ(`x`) for an integer `x`, as in the factorial of a latent count."""
    builder, name, is_large = x.builder, "pymc_vb_log_gamma", x >= _LOG_GAMMA_TABLE.size
    if not (table := builder.module.globals.get(name)):
        values = ir.ArrayType(ir.DoubleType(), _LOG_GAMMA_TABLE.size)(_LOG_GAMMA_TABLE.tolist())
        table = ir.GlobalVariable(builder.module, values.type, name)
        table.initializer, table.global_constant, table.linkage = values, True, "private"
    indices = select_lanes(is_large | (x < 0.0), 0.0, x).convert_dtype("int32").get_elements()
    entries = [builder.load(builder.gep(table, [lanes.INDEX(0), index])) for index in indices]
    result = lanes.pack_elements(builder, entries, "float64")
    return select_rare_lanes(is_large, lambda: _compute_stirling_series(x), result)


def compute_psi(x: Lanes) -> Lanes:
    """Return the digamma function of `x`, by the derivative of Stirling's series and reflection."""
    z, product, derivative = _shift_argument(select_lanes(x > 0.0, x, 1.0 - x))
    inverse = 1.0 / z
    series = _evaluate_polynomial(_DIGAMMA_SERIES, inverse * inverse) * (inverse * inverse)
    result = compute_log(z) - 0.5 * inverse - series - derivative / product

    def reflect_result() -> Lanes:
        fraction = x - x.call_intrinsic("rint")
        reflected = result - np.pi / lanes.call_libm("tan", np.pi * fraction)
        pole = select_lanes(x.compare_lanes("==", 0.0), -1.0 / x, np.nan)
        return select_lanes(fraction.compare_lanes("==", 0.0), pole, reflected)

    return select_rare_lanes(x <= 0.0, reflect_result, result)


def _restrict_flags(function: Callable[[Lanes], Lanes]) -> Callable[[Lanes], Lanes]:
    return lambda x: function(Lanes(x.builder, x.value, x.dtype, ("contract",)))


FUNCTIONS = {
    function.__name__.removeprefix("compute_"): _restrict_flags(function)
    for function in (
        compute_exp, compute_expm1, compute_log, compute_log1p, compute_unit_log1p,
        compute_gammaln, compute_integer_gammaln, compute_psi,
    )
}  # fmt: skip
