"""python -m understage.transformers chat|serve MODEL [--memory SIZE]"""

from ._command import main

if __name__ == "__main__":
    main()
