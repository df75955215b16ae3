"""Ways to run a function through the compiler."""

import jax

import jax_mpk


def compiled(fn, donate=(), target=None):
    """`fn` as one megakernel on the default back end."""
    step = jax.jit(jax_mpk.megakernel(fn, target=target), donate_argnums=donate)

    def run(*args):
        results = jax.block_until_ready(step(*args))
        jax_mpk.check()
        return results

    return run


def compiled_step(step):
    """A decode step, with its cache donated."""
    return compiled(step, donate=1)
