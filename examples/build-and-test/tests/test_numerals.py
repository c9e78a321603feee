"""These test the built program. The sources are not shipped to the shards."""

import subprocess
import unittest


def convert(*words):
    done = subprocess.run(["dist/numerals.pyz", *map(str, words)], capture_output=True, text=True)
    return (done.stdout or done.stderr).strip()


class Numerals(unittest.TestCase):
    def test_writing(self):
        self.assertEqual(convert(4, 1994), "IV MCMXCIV")

    def test_reading(self):
        self.assertEqual(convert("XLII", "mmxxvi"), "42 2026")

    def test_every_number_comes_back(self):
        numbers = list(map(str, range(1, 4000)))
        self.assertEqual(convert(*convert(*numbers).split()).split(), numbers)

    def test_zero_is_refused(self):
        self.assertEqual(convert(0), "0 is not from 1 to 3999")

    def test_four_in_a_row_are_refused(self):
        self.assertEqual(convert("IIII"), "IIII is not a Roman numeral")
