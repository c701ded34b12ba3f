from fused_vendor.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
