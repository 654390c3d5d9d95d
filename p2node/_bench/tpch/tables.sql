-- The tables of TPC-H. What follows a table's columns is its placement by hand. The other systems,
-- and the run with the default placement, leave it out.

CREATE TABLE region (
    r_regionkey INTEGER, r_name TEXT, r_comment TEXT, PRIMARY KEY (r_regionkey)
) REPLICATED WITH (replicas = 1);

CREATE TABLE nation (
    n_nationkey INTEGER, n_name TEXT, n_regionkey INTEGER, n_comment TEXT, PRIMARY KEY (n_nationkey)
) REPLICATED WITH (replicas = 1);

CREATE TABLE supplier (
    s_suppkey INTEGER, s_name TEXT, s_address TEXT, s_nationkey INTEGER, s_phone TEXT, s_acctbal REAL,
    s_comment TEXT, PRIMARY KEY (s_suppkey)
) PARTITION BY HASH (s_suppkey) WITH (replicas = 1);

CREATE TABLE customer (
    c_custkey INTEGER, c_name TEXT, c_address TEXT, c_nationkey INTEGER, c_phone TEXT, c_acctbal REAL,
    c_mktsegment TEXT, c_comment TEXT, PRIMARY KEY (c_custkey)
) PARTITION BY HASH (c_custkey) WITH (replicas = 1);

CREATE TABLE part (
    p_partkey INTEGER, p_name TEXT, p_mfgr TEXT, p_brand TEXT, p_type TEXT, p_size INTEGER, p_container TEXT,
    p_retailprice REAL, p_comment TEXT, PRIMARY KEY (p_partkey)
) PARTITION BY HASH (p_partkey) WITH (replicas = 1);

CREATE TABLE partsupp (
    ps_partkey INTEGER, ps_suppkey INTEGER, ps_availqty INTEGER, ps_supplycost REAL, ps_comment TEXT,
    PRIMARY KEY (ps_partkey, ps_suppkey)
) PARTITION BY HASH (ps_partkey) WITH (colocate = 'part');

CREATE TABLE orders (
    o_orderkey INTEGER, o_custkey INTEGER, o_orderstatus TEXT, o_totalprice REAL, o_orderdate TEXT,
    o_orderpriority TEXT, o_clerk TEXT, o_shippriority INTEGER, o_comment TEXT, PRIMARY KEY (o_orderkey)
) PARTITION BY HASH (o_orderkey) WITH (replicas = 1);

CREATE TABLE lineitem (
    l_orderkey INTEGER, l_partkey INTEGER, l_suppkey INTEGER, l_linenumber INTEGER, l_quantity REAL,
    l_extendedprice REAL, l_discount REAL, l_tax REAL, l_returnflag TEXT, l_linestatus TEXT, l_shipdate TEXT,
    l_commitdate TEXT, l_receiptdate TEXT, l_shipinstruct TEXT, l_shipmode TEXT, l_comment TEXT,
    PRIMARY KEY (l_orderkey, l_linenumber)
) PARTITION BY HASH (l_orderkey) WITH (colocate = 'orders');
