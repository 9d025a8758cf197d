# In the repository's settings, set the source of Pages to GitHub Actions.
name: Publish the site

on:
  push:
    branches: [main]
    paths: [results/**, harness/**]
  workflow_dispatch:

permissions:
  contents: read

concurrency: pages

# The actions are named by tag. Their commits have not been checked against their repositories.
jobs:
  build:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: ./nox -s site
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
  deploy:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v4
