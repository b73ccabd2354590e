"""The nouns: ops, cases, properties and failures. It imports nothing else of ours."""
