"""Where bytes live: storages, the three tiers, the ledger, and the launch of compiled code."""
