"""The time in a ttl column. Stored indexes are on this expression, so it is a stored format."""

# As seconds, these would be 20 January to 4 March 1970.
_JULIAN_DAYS = "1721059.5 AND 5373484.5"  # The years 0 to 9999.
_JULIAN_DAY_OF_1970 = 2440587.5


def seconds_of(column: str) -> str:
    """SQL for the seconds since 1970, or NULL if the value is no time.

    An index on it must never fail, so only text that starts with a date reaches strftime, which refuses 'now' there.
    Nor may its value depend on SQLite's version, so the fraction, which versions round differently, is added apart.
    """
    whole = f"substr({column}, 1, 19) || ltrim(substr({column}, 21), '0123456789')"
    return (
        f"CASE WHEN typeof({column}) IN ('integer', 'real') "
        f"THEN iif({column} BETWEEN {_JULIAN_DAYS}, ({column} - {_JULIAN_DAY_OF_1970}) * 86400, {column}) "
        f"WHEN typeof({column}) != 'text' OR {column} NOT GLOB '[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]*' THEN NULL "
        f"WHEN substr({column}, 20, 1) = '.' THEN strftime('%s', {whole}) + CAST(substr({column}, 20) AS REAL) "
        f"ELSE strftime('%s', {column}) + 0 END"
    )
