"""Which blocks of the KV cache each request holds, and which texts the idle ones keep."""
