"""A decoder with experts, quantised weights, paged caches and token trees, in their usual spellings."""
