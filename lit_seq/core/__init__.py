"""What several packages share. It imports no other part of lit_seq."""
