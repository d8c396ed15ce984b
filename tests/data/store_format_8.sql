BEGIN TRANSACTION;
CREATE TABLE descriptions (problem TEXT PRIMARY KEY, description TEXT NOT NULL, saved_at REAL NOT NULL);
INSERT INTO "descriptions" VALUES('cf0e55982851fb964e51b611e8f9e9b8','{"key": {"size": 10}, "configs": {"1bbf0beec2f6ad7d6b65adcff0abf25c": {"BLOCK": 16, "num_warps": 1, "num_ctas": 1, "num_stages": 3}, "4cca4ef3d1d6bf04c28d02c58d7d6b04": {"BLOCK": 128, "num_warps": 8, "num_ctas": 1, "num_stages": 8}}, "autotuner": {"module": "__main__", "source": "f5a9c335ea5131cce665939bd63f6e42", "build": "6dbac854f744e3b3cf8790a6a130f05c", "dtypes": {"x": "torch.float32"}, "tritons_key": [10, "torch.float32"], "classes": ["tunepool.api.autotune.PoolAutotuner", "triton.runtime.autotuner.Autotuner"], "has_own_loop": false, "has_pre_hook": false, "is_plain": true, "cache_entry": {"backend": "ptxas-blackwell: NVIDIA (R) Ptx optimizing assembler\nCopyright (c) 2005-2026 NVIDIA Corporation\nBuilt on Mon_Aug_03_13:24:11_PDT_2026\nCuda compilation tools, release 13.4, V13.4.59\nBuild cuda_13.4.r13.4/compiler.38657139_0\n-90", "kernel": "aab0e81b4243207cebfa580cba1de146ca187d6f88e3ce3450d5d5fe67a4075b", "variables": "[]", "key": "(10, ''torch.float32'')", "configs": ["BLOCK: 16, num_warps: 1, num_ctas: 1, num_stages: 3, maxnreg: None, ir_override: None", "BLOCK: 128, num_warps: 8, num_ctas: 1, num_stages: 8, maxnreg: None, ir_override: None"]}}}',1.7986775925223722458e+09);
CREATE TABLE problems (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL
    , origin TEXT NOT NULL DEFAULT '', triton TEXT NOT NULL DEFAULT '') WITHOUT ROWID;
INSERT INTO "problems" VALUES('cf0e55982851fb964e51b611e8f9e9b8','square','(10, ''torch.float32'')','cpu (AMD EPYC)','autotune','3.9.0');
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
        saved_at REAL NOT NULL, checked_by TEXT NOT NULL DEFAULT '', findings TEXT NOT NULL DEFAULT '{}', exceptions TEXT NOT NULL DEFAULT '', resources TEXT NOT NULL DEFAULT 'null', compile_s REAL NOT NULL DEFAULT 0, PRIMARY KEY (problem, trial, launch)
    );
INSERT INTO "trials" VALUES('cf0e55982851fb964e51b611e8f9e9b8','4cca4ef3d1d6bf04c28d02c58d7d6b04','','BLOCK: 128, num_warps: 8, num_ctas: 1, num_stages: 8','too_large','OutOfResources: out of resource: shared memory, Required: 1048576, Hardware limit: 232448. Reducing block sizes or `num_stages` may help.','[]',NULL,1.79867758964064764978e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{}','OutOfResources','{"registers": null, "spills": null, "shared_memory": 1048576, "occupancy": null}',6.87695668999936060572e-01);
INSERT INTO "trials" VALUES('cf0e55982851fb964e51b611e8f9e9b8','1bbf0beec2f6ad7d6b65adcff0abf25c','','BLOCK: 16, num_warps: 1, num_ctas: 1, num_stages: 3','ok','','[2817.566, 368.971, 3571.678, 2388.413, 496.64, 133.34, 92.463, 86.101, 83.456, 81.994, 81.493, 80.521, 80.17, 81.953, 96.471, 87.073, 89.648, 86.241, 89.267, 85.661, 87.654, 81.352, 89.207, 91.862, 91.581, 88.726, 83.416, 88.265, 90.489, 94.277]',NULL,1.7986775923482379913e+09,'b9a2dd10754c9da601838e23a9f121c4','{}','','{"registers": 43, "spills": 0, "shared_memory": 4096, "occupancy": 0.5}',8.48337216999993870558e-01);
CREATE TABLE winners (
        problem TEXT NOT NULL, field TEXT NOT NULL, trial TEXT NOT NULL, saved_at REAL NOT NULL DEFAULT 0, PRIMARY KEY (problem, field)
    ) WITHOUT ROWID;
INSERT INTO "winners" VALUES('cf0e55982851fb964e51b611e8f9e9b8','9047b48e51fb493865f783a1e66ccb1f','1bbf0beec2f6ad7d6b65adcff0abf25c',1.79867759248035740857e+09);
COMMIT;
PRAGMA user_version = 8;
