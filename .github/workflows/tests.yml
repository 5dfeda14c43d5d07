name: tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  K2GRAD_TEST_GPUS: sm_90 gfx942
  PYTHONUTF8: "1"

defaults:
  run:
    shell: bash

jobs:
  tox:
    name: ${{ matrix.name || matrix.env }} (${{ matrix.os }})
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, env: lint }
          - { os: ubuntu-latest, env: "compile21,compile23" }
          # With no k2.
          - { os: ubuntu-latest, env: fallback }
          - { os: ubuntu-latest, env: newest }
          - { os: macos-latest, env: newest }
          - { os: windows-latest, env: newest }
          # With a k2 wheel. Where no torch is named, tools/with_k2.py takes PyPI's.
          - { os: ubuntu-latest, env: k2, name: "k2 1.23.4, torch 1.13.1" }
          - { os: ubuntu-latest, env: k2, name: "k2 1.24.4, torch 2.5.1", torch: "2.5.1" }
          - { os: ubuntu-latest, env: k2, name: "k2 1.24.4, torch 2.13.0", torch: "2.13.0" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"

      - name: Install the recorded speech
        if: matrix.env == 'fallback'
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends pocketsphinx-testdata

      # PyPI's torch for Linux is a CUDA build, on which the simulated GPU cannot run.
      - name: Prefer torch's CPU build
        if: runner.os == 'Linux' && (matrix.env == 'fallback' || matrix.env == 'newest')
        run: echo PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu >> "$GITHUB_ENV"

      - name: Find the wheel in k2's own index
        if: matrix.torch
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          pattern="https://[^\"]*/k2-1\.24\.4[^\"]*torch${TORCH}-cp311-[^\"]*linux[^\"]*x86_64\.whl"
          wheel=$(curl -fsSL https://k2-fsa.github.io/k2/cpu.html | grep -oE "$pattern" | sort | tail -n 1)
          printf 'K2_WHEEL=%s\nK2_TORCH=%s\n' "$wheel" "$TORCH" >> "$GITHUB_ENV"

      - run: python -m pip install tox
      - run: tox -e ${{ matrix.env }}
