"""Arithmetic that mixes the two parts of a complex number. Views and sums treat each part alone."""

from functools import partial

from jax_mpk.compiler.importer.rules.contractions import contract
from jax_mpk.compiler.importer.rules.pointwise import combine, compare, converted, is_const, power
from jax_mpk.compiler.importer.table import COMPLEX_RULES, rule
from jax_mpk.compiler.importer.values import Site, Value
from jax_mpk.compiler.ir.dtypes import BOOL
from jax_mpk.compiler.ir.expr import Expr, apply, const, select

Complex = tuple[Expr, Expr]

complex_rule = partial(rule, pairs="whole", table=COMPLEX_RULES)
_add, _sub, _mul, _div = (partial(combine, op) for op in ("add", "sub", "mul", "div"))


def _parts(z: Value) -> Complex:
    return z.expr, const(0, z.dtype) if z.second is None else z.second


def _map(site: Site, z: Complex) -> Value:
    return site.map(z[0]).paired_with(site.map(z[1]))


def _multiply(x: Complex, y: Complex) -> Complex:
    return _sub(_mul(x[0], y[0]), _mul(x[1], y[1])), _add(_mul(x[0], y[1]), _mul(x[1], y[0]))


def _divide(x: Complex, y: Complex) -> Complex:
    if is_const(y[1], 0):
        return _div(x[0], y[0]), _div(x[1], y[0])
    # Through the unit vector, so that no square overflows.
    length = apply("hypot", *y)
    real, imaginary = _multiply(x, (_div(y[0], length), apply("neg", _div(y[1], length))))
    return _div(real, length), _div(imaginary, length)


@rule("complex", pairs="whole")
def _complex(site: Site, real: Value, imaginary: Value) -> Value:
    return _map(site, (real.expr, imaginary.expr))


@rule("real", pairs="whole")
def _real(site: Site, z: Value) -> Value:
    return z.half(0)


@rule("imag", pairs="whole")
def _imaginary(site: Site, z: Value) -> Value:
    return z.half(1)


@rule("conj", pairs="whole")
def _conjugate(site: Site, z: Value) -> Value:
    return _map(site, (z.expr, apply("neg", _parts(z)[1])))


@complex_rule("convert_element_type")
def _convert(site: Site, z: Value) -> Value:
    real, imaginary = (converted(part, z.dtype, site.dtype) for part in _parts(z))
    if site.results[0].is_pair:
        return _map(site, (real, imaginary))
    return site.map(apply("or", real, imaginary) if site.dtype == BOOL else real)


@complex_rule("mul", rounds=True)
def _product(site: Site, x: Value, y: Value) -> Value:
    return _map(site, _multiply(_parts(x), _parts(y)))


@complex_rule("div", rounds=True)
def _quotient(site: Site, x: Value, y: Value) -> Value:
    return _map(site, _divide(_parts(x), _parts(y)))


@complex_rule("square", "integer_pow", rounds=True)
def _power(site: Site, z: Value) -> Value:
    exponent, one = site.params.get("y", 2), (const(1, z.dtype), const(0, z.dtype))
    result = power(_parts(z), abs(exponent), _multiply) if exponent else one
    return _map(site, _divide(one, result) if exponent < 0 else result)


@complex_rule("abs", rounds=True)
def _magnitude(site: Site, z: Value) -> Value:
    return site.map(apply("hypot", *_parts(z)))


@complex_rule("exp", rounds=True)
def _exp(site: Site, z: Value) -> Value:
    real, angle = _parts(z)
    length, zero = site.map(apply("exp", real)).expr, const(0, z.dtype)
    imaginary = select(apply("eq", angle, zero), zero, _mul(length, apply("sin", angle)))
    return _map(site, (_mul(length, apply("cos", angle)), imaginary))


def _equal(x: Value, y: Value) -> Expr:
    return apply("and", *(compare("eq", a, b) for a, b in zip(_parts(x), _parts(y), strict=True)))


complex_rule("eq")(lambda site, x, y: site.map(_equal(x, y)))
complex_rule("ne")(lambda site, x, y: site.map(apply("not", _equal(x, y))))


@complex_rule("dot_general", rounds=True)
def _dot(site: Site, x: Value, y: Value) -> Value:
    def term(m: int, n: int) -> Expr:
        a, b = Value(x.shape, x.dtype, _parts(x)[m]), Value(y.shape, y.dtype, _parts(y)[n])
        return contract(site, a, b).expr

    return _map(site, (_sub(term(0, 0), term(1, 1)), _add(term(0, 1), term(1, 0))))
