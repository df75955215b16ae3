"""Rounds whole numbers to multiples, divisors and powers of two."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def largest_divisor(number: int, most: int) -> int:
    """Of those up to `most`, and at least 1."""
    return max(n for n in range(1, max(most, 1) + 1) if number % n == 0)


def floor_power(number: int) -> int:
    """Of two, and at least 1."""
    return 1 << max(number, 1).bit_length() - 1
