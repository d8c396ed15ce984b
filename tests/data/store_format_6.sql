PRAGMA user_version = 6;
BEGIN TRANSACTION;
CREATE TABLE problems (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL
    , origin TEXT NOT NULL DEFAULT '', triton TEXT NOT NULL DEFAULT '') WITHOUT ROWID;
INSERT INTO "problems" VALUES('9a72bc532e99717eccd5621ed1213e02','work','1','cpu (AMD EPYC)','tune','3.9.0');
CREATE TABLE samples (
        problem TEXT NOT NULL, configs TEXT NOT NULL, saved_at REAL NOT NULL, chosen_by TEXT NOT NULL,
        spent TEXT NOT NULL, PRIMARY KEY (problem, chosen_by)
    );
CREATE TABLE suspects (
        problem TEXT NOT NULL, trial TEXT NOT NULL, config TEXT NOT NULL, strikes INTEGER NOT NULL,
        saved_at REAL NOT NULL, PRIMARY KEY (problem, trial)
    ) WITHOUT ROWID;
CREATE TABLE trials (
        problem TEXT NOT NULL, trial TEXT NOT NULL, launch TEXT NOT NULL, config TEXT NOT NULL,
        status TEXT NOT NULL, detail TEXT NOT NULL, samples_us TEXT NOT NULL, deadline_s REAL,
        saved_at REAL NOT NULL, checked_by TEXT NOT NULL DEFAULT '', findings TEXT NOT NULL DEFAULT '{}', exceptions TEXT NOT NULL DEFAULT '', PRIMARY KEY (problem, trial, launch)
    );
INSERT INTO "trials" VALUES('9a72bc532e99717eccd5621ed1213e02','d72d894f985bd03d73bf9ea1d17a5aed','','''bad syntax''','compile_error','SyntaxError: expected '':''
(at make_store.py:5)','[]',NULL,1.79860887970141959191e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{}','SyntaxError');
INSERT INTO "trials" VALUES('9a72bc532e99717eccd5621ed1213e02','022d6abe77e903013d0c0c18f59ea75e','','''too large''','too_large','TooLarge: needs 300000 bytes
(at make_store.py:12)','[]',NULL,1.79860887970775961872e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{}','TooLarge');
INSERT INTO "trials" VALUES('9a72bc532e99717eccd5621ed1213e02','78c6d5cd0a8481d33958f55ce424028a','','''wrapped''','compile_error','ValueError: no such tile
KeyError: ''BLOCK''
(at make_store.py:10)','[]',NULL,1.79860887971695232391e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{}','ValueError KeyError');
INSERT INTO "trials" VALUES('9a72bc532e99717eccd5621ed1213e02','3aa3732a177a07f6818f3018c30d28c5','','''slow''','ok','','[20118.609, 20177.039, 20183.16]',NULL,1.79860887987046885487e+09,'34f302a48e9319e23ecfcb319c2d6818','{}','');
INSERT INTO "trials" VALUES('9a72bc532e99717eccd5621ed1213e02','58ed64a7d367ed9410b9548189823dbf','call','''crash''','crashed','the worker died of SIGSEGV (Segmentation fault)
  File "make_store.py", line 17 in work','[]',NULL,1.79860887989495944975e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{}','');
INSERT INTO "trials" VALUES('9a72bc532e99717eccd5621ed1213e02','35fd9f81eb201de157c97dcf4c8022ef','call','''hang''','timeout','timeout: not finished after 2 s','[]',2.0,1.79860888192071270946e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{}','');
INSERT INTO "trials" VALUES('9a72bc532e99717eccd5621ed1213e02','5ca1891899345ff78fab0b1199cbf7ba','','''fast''','ok','','[1066.571, 1088.501, 1088.101, 1092.479, 1088.602, 1086.769, 1088.832, 1087.96, 1086.578, 1083.432, 1085.506, 1085.326, 1087.27, 1084.685, 1085.316, 1093.161, 1084.985, 1085.676, 1101.396, 1092.58, 1086.258, 1088.522, 1086.348, 1086.267, 1088.873, 1098.23, 1086.669, 1083.653, 1087.37, 1085.326]',NULL,1.79860888205255937573e+09,'34f302a48e9319e23ecfcb319c2d6818','{}','');
CREATE TABLE winners (
        problem TEXT NOT NULL, field TEXT NOT NULL, trial TEXT NOT NULL, saved_at REAL NOT NULL DEFAULT 0, PRIMARY KEY (problem, field)
    ) WITHOUT ROWID;
INSERT INTO "winners" VALUES('9a72bc532e99717eccd5621ed1213e02','070b48b1b5de0a4d58e25618745b0190','5ca1891899345ff78fab0b1199cbf7ba',1.79860888205888605115e+09);
COMMIT;
