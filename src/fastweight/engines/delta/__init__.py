"""The chunked gated delta rule. docs/delta-rule.md derives it, with the names used here."""
