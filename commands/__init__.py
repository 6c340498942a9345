"""The commands: parse, call, print. Each imports its work late, so that `--help` is instant."""
