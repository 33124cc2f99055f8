"""The studies of Chen et al.: experiments beside the leaderboard, each with its data and figure."""
