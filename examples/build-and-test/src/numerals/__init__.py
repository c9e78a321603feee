"""Roman numerals."""

_VALUES = {"M": 1000, "CM": 900, "D": 500, "CD": 400, "C": 100, "XC": 90, "L": 50, "XL": 40}
_VALUES |= {"X": 10, "IX": 9, "V": 5, "IV": 4, "I": 1}


def to_roman(number):
    if not 0 < number < 4000:
        raise ValueError(f"{number} is not from 1 to 3999")
    text = ""
    for letters, value in _VALUES.items():
        count, number = divmod(number, value)
        text += letters * count
    return text


def from_roman(text):
    number, rest = 0, text.upper()
    for letters, value in _VALUES.items():
        while rest.startswith(letters):
            number, rest = number + value, rest.removeprefix(letters)
    if not 0 < number < 4000 or to_roman(number) != text.upper():
        raise ValueError(f"{text} is not a Roman numeral")
    return number
