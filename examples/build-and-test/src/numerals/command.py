"""Converts each argument to or from Roman numerals."""

import sys

from numerals import from_roman, to_roman


def main():
    try:
        print(*(to_roman(int(one)) if one.isdecimal() else from_roman(one) for one in sys.argv[1:]))
    except ValueError as error:
        sys.exit(str(error))
