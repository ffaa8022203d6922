"""How the guard checks a step, judges it and skips it, on each back end and across shards."""
