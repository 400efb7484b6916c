# Every step is a script of the repository, so it runs the same way on your machine.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  plain:
    name: cargo test, with only Rust
    runs-on: ubuntu-24.04
    container: rust:1.95-slim-bookworm
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: cargo test --locked

  everything:
    name: Lints, tests and fuzzing
    runs-on: ubuntu-24.04
    # The scripts install Debian's packages, and some tests make namespaces.
    container: &debian
      image: rust:1.95-bookworm
      options: --privileged --init
    timeout-minutes: 90
    steps:
      - &checkout
        uses: actions/checkout@v4
        with:
          # The upgrade test builds the previous release.
          fetch-depth: 0
      - &micromamba
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: git config --global --add safe.directory '*'
      - run: rustup component add clippy rustfmt
      - run: .ci/run
      - run: scripts/test --test fleet upgrade -- --ignored
      - run: target/tools/conda/bin/cargo-deny check advisories

  release:
    if: github.ref_type == 'tag' || github.event_name == 'workflow_dispatch'
    needs: [plain, everything]
    runs-on: ubuntu-24.04
    container: *debian
    timeout-minutes: 90
    steps:
      - *checkout
      - *micromamba
      - run: git config --global --add safe.directory '*'
      - run: rustup target add aarch64-unknown-linux-gnu
      - run: tools/release amd64 arm64
      - run: tests/operate/artifacts
      - run: tests/operate/install --debug
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: target/dist
