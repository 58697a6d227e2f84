"""From rows and their advantages to updates of the policy."""
