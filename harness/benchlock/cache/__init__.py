"""The cache of models, tools and builds that runs share."""
