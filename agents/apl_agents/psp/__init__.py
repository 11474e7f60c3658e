"""PSP's sampling policy, VSSP: a soft actor-critic whose networks score the pool row by row."""
