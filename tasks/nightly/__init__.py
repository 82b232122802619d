"""What keeps a suite's winners fast: re-timing them, and deciding where a night's budget goes."""
