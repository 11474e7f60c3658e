"""PSP's sampling policy, VSSP: a soft actor-critic whose networks score each candidate separately."""
