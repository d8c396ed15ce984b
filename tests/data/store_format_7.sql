BEGIN TRANSACTION;
CREATE TABLE descriptions (problem TEXT PRIMARY KEY, description TEXT NOT NULL, saved_at REAL NOT NULL);
INSERT INTO "descriptions" VALUES('5714e15cfae140852ec25581f0ff5605','{"key": {"size": 10}, "configs": {"1c1aa9d715fc500fba1bf7eed5ee6dab": {"BLOCK": 32, "num_warps": 4, "num_ctas": 1, "num_stages": 3}, "ad60a98102a0f5d2962ac971c289b1e3": {"BLOCK": 16, "num_warps": 4, "num_ctas": 1, "num_stages": 3}}, "autotuner": {"module": "__main__", "source": "8a1079a9fd8e9d4e72abfb1cbff3c291", "build": "b0611613b2bc741acad941ffd302135f", "dtypes": {"x": "torch.float32"}, "tritons_key": [10, "torch.float32"], "classes": ["tunepool.api.autotune.PoolAutotuner", "triton.runtime.autotuner.Autotuner"], "has_own_loop": false, "has_pre_hook": false, "is_plain": true, "cache_entry": null}}',1.79862955319982147214e+09);
CREATE TABLE problems (
        id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL
    , origin TEXT NOT NULL DEFAULT '', triton TEXT NOT NULL DEFAULT '') WITHOUT ROWID;
INSERT INTO "problems" VALUES('5714e15cfae140852ec25581f0ff5605','add_one','(10, ''torch.float32'')','cpu (AMD EPYC)','autotune','3.9.0');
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
INSERT INTO "trials" VALUES('5714e15cfae140852ec25581f0ff5605','1c1aa9d715fc500fba1bf7eed5ee6dab','','BLOCK: 32, num_warps: 4, num_ctas: 1, num_stages: 3','ok','','[1252.961, 1211.733, 2031.731, 1369.058, 1266.596, 1166.318, 1188.98, 1233.504, 1307.763, 1225.389, 1379.377, 1176.897, 1187.478, 1161.449, 1153.514, 1156.46, 1182.708, 1225.208, 1270.584, 1181.256, 1139.607, 1172.299, 1239.144, 1220.429, 1312.012, 1378.857, 1209.99, 1236.63, 1349.942, 1236.68, 1615.01, 1384.167, 1240.968, 1229.827, 1200.051, 1226.911, 1188.83, 1233.233, 1272.397, 1222.363, 1156.168, 1158.433, 1169.343, 1165.326, 1164.524, 1180.926, 1187.067, 1195.322, 1209.438, 1190.293, 1273.92, 1210.64, 1145.108, 1145.589, 1144.316, 1225.479, 1196.675, 1191.034, 1175.716, 1266.165, 1199.66, 1197.857, 1231.52, 1240.267, 1325.257, 1193.269, 1154.836, 1183.92, 1209.008, 1175.024, 1178.651, 1187.187, 1212.925, 1232.301, 1206.964, 1233.955, 1269.241, 1199.5, 1178.07, 1268.039, 1224.788, 1278.458, 1231.771, 1275.212, 1353.55, 1197.617, 1240.437, 1193.59, 1235.447, 1275.653]',NULL,1.79862955303889966015e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{"x": {"group": "6407cdf8321a4077b5dc37bb5febf460/0", "telling": true, "steady": true, "difference": "", "varies": [], "is_nan": false, "fills": false, "is_tentative": false}}','');
INSERT INTO "trials" VALUES('5714e15cfae140852ec25581f0ff5605','ad60a98102a0f5d2962ac971c289b1e3','','BLOCK: 16, num_warps: 4, num_ctas: 1, num_stages: 3','ok','','[1269.461, 1205.542, 1391.3, 1262.258, 2065.284, 1189.331, 1256.717, 1192.237, 1241.018, 1251.548, 1343.671, 1218.155, 1201.134, 1151.65, 1179.502, 1184.432, 1174.243, 1151.721, 1171.488, 1150.628, 1185.905, 1186.987, 1199.029, 1247.079, 1518.729, 1254.343, 1235.057, 1254.112, 1260.705, 1195.743, 1379.918, 1512.948, 1235.528, 1201.895, 1269.241, 1216.481, 1239.125, 1176.267, 1160.226, 1172.5, 1145.038, 1180.264, 1201.754, 1156.008, 1247.3, 1221.09, 1323.062, 1226.57, 1190.533, 1242.15, 1188.35, 1167.009, 1290.41, 1152.553, 1200.482, 1243.522, 1190.584, 1193.91, 1161.088, 1279.48, 1181.416, 1208.427, 1186.807, 1249.003, 1177.328, 1375.049, 1191.515, 1194.982, 1189.692, 1173.522, 1213.206, 1250.776, 1255.706, 1192.877, 1218.365, 1333.08, 1229.136, 1223.094, 1286.573, 1226.631, 1238.243, 1243.713, 1373.897, 1224.868, 1304.897, 1208.146, 1230.818, 1233.784, 1210.009, 1230.058]',NULL,1.79862955303894400593e+09,'2f7c15869a45c131da3d55d4b28dcb0d','{"x": {"group": "6407cdf8321a4077b5dc37bb5febf460/0", "telling": true, "steady": true, "difference": "", "varies": [], "is_nan": false, "fills": false, "is_tentative": false}}','');
CREATE TABLE winners (
        problem TEXT NOT NULL, field TEXT NOT NULL, trial TEXT NOT NULL, saved_at REAL NOT NULL DEFAULT 0, PRIMARY KEY (problem, field)
    ) WITHOUT ROWID;
INSERT INTO "winners" VALUES('5714e15cfae140852ec25581f0ff5605','82fbe87c324c05f1041beff51a3ec136','1c1aa9d715fc500fba1bf7eed5ee6dab',1.7986295531807162762e+09);
COMMIT;
PRAGMA user_version = 7;
