name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The checks build the released commit.
          fetch-depth: 0
      - name: Use the minimum Rust version
        run: |
          version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
          rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
          rustup default "$version"
      - name: Make room for the builds and images
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      # The scripts install packages only as root, and building an image needs root too.
      - name: Get the packages and images
        run: sudo env "PATH=$PATH" scripts/test --prepare
      - run: .ci/run
