name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        target: [aarch64-unknown-linux-gnu, aarch64-unknown-linux-musl, x86_64-unknown-linux-musl]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v4
      - run: cargo install cross --locked
      - run: cross build --release --locked --target "$TARGET"
        env:
          CARGO_PROFILE_RELEASE_STRIP: symbols
      - name: Make an image with the binary
        run: cross run --release --locked --target "$TARGET" -- generate -m tests/fixtures/bundle-v1 -o /tmp/check.png
        env:
          CARGO_PROFILE_RELEASE_STRIP: symbols
      - name: Archive
        run: |
          name="fewstep-$GITHUB_REF_NAME-$TARGET"
          mkdir "$name"
          cp -r "target/$TARGET/release/fewstep" README.md CHANGELOG.md LICENSE docs "$name"
          tar -czf "$name.tar.gz" "$name"
          sha256sum "$name.tar.gz" > "$name.tar.gz.sha256"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: "*.tar.gz*"

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" --repo "$GITHUB_REPOSITORY" --verify-tag --draft ./*.tar.gz*
        env:
          GH_TOKEN: ${{ github.token }}
