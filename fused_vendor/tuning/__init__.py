"""Optional tuning: racing configurations, storing the winners, and counting what calls use."""
