"""These SQL statements upgrade the SQLite file from each format to the next.

A released format never changes, so the tables keep older names than the code: `suspects` holds the `InFlight` entries,
`samples` holds the `ConfigSelection`s, and `winners.field` is the candidate set.
"""

_FORMAT_1 = (
    """CREATE TABLE problems (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL
    ) WITHOUT ROWID""",
    """CREATE TABLE trials (
        problem TEXT NOT NULL, trial TEXT NOT NULL, launch TEXT NOT NULL, config TEXT NOT NULL,
        status TEXT NOT NULL, detail TEXT NOT NULL, samples_us TEXT NOT NULL, deadline_s REAL,
        saved_at REAL NOT NULL, PRIMARY KEY (problem, trial, launch)
    )""",
    """CREATE TABLE winners (
        problem TEXT NOT NULL, field TEXT NOT NULL, trial TEXT NOT NULL, PRIMARY KEY (problem, field)
    ) WITHOUT ROWID""",
)
_FORMAT_2 = (
    "ALTER TABLE trials ADD COLUMN checked_by TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE trials ADD COLUMN findings TEXT NOT NULL DEFAULT '{}'",
)
_FORMAT_3 = (
    "ALTER TABLE problems ADD COLUMN origin TEXT NOT NULL DEFAULT ''",
    "ALTER TABLE winners ADD COLUMN saved_at REAL NOT NULL DEFAULT 0",
    """CREATE TABLE suspects (
        problem TEXT NOT NULL, trial TEXT NOT NULL, config TEXT NOT NULL, strikes INTEGER NOT NULL,
        saved_at REAL NOT NULL, PRIMARY KEY (problem, trial)
    ) WITHOUT ROWID""",
    "CREATE TABLE samples (problem TEXT PRIMARY KEY, configs TEXT NOT NULL, saved_at REAL NOT NULL)",
)
_FORMAT_4 = (
    "ALTER TABLE samples RENAME TO old_samples",
    """CREATE TABLE samples (
        problem TEXT NOT NULL, configs TEXT NOT NULL, saved_at REAL NOT NULL, chosen_by TEXT NOT NULL,
        spent TEXT NOT NULL, PRIMARY KEY (problem, chosen_by)
    )""",
    "INSERT INTO samples SELECT problem, configs, saved_at, '', '' FROM old_samples",
    "DROP TABLE old_samples",
)
_FORMAT_5 = ("ALTER TABLE problems ADD COLUMN triton TEXT NOT NULL DEFAULT ''",)
_FORMAT_6 = (
    "ALTER TABLE trials ADD COLUMN exceptions TEXT NOT NULL DEFAULT ''",
    # The detail of a trial that raised begins with the name of the outermost exception and a colon.
    """UPDATE trials SET exceptions = substr(detail, 1, instr(detail, ':') - 1)
    WHERE status IN ('compile_error', 'too_large', 'error', 'out_of_memory')
        AND instr(detail, ':') > 1 AND substr(detail, 1, instr(detail, ':') - 1) NOT GLOB '*[^A-Za-z0-9_]*'""",
)
_FORMAT_7 = ("CREATE TABLE descriptions (problem TEXT PRIMARY KEY, description TEXT NOT NULL, saved_at REAL NOT NULL)",)
_FORMAT_8 = (
    "ALTER TABLE trials ADD COLUMN resources TEXT NOT NULL DEFAULT 'null'",
    "ALTER TABLE trials ADD COLUMN compile_s REAL NOT NULL DEFAULT 0",
)
# UPGRADES[n] turns format n into format n + 1. An empty file has format 0.
UPGRADES = (_FORMAT_1, _FORMAT_2, _FORMAT_3, _FORMAT_4, _FORMAT_5, _FORMAT_6, _FORMAT_7, _FORMAT_8)
FORMAT = len(UPGRADES)
# This maps each table to the column that holds the problem's id.
TABLES = {
    "problems": "id",
    "trials": "problem",
    "winners": "problem",
    "suspects": "problem",
    "samples": "problem",
    "descriptions": "problem",
}
