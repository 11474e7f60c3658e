"""The `learned` agent: a policy with few weights, which `apl train` trains across tasks."""
