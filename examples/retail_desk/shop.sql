CREATE TABLE customers (id TEXT PRIMARY KEY, name TEXT NOT NULL, email TEXT NOT NULL);
CREATE TABLE orders (
    id TEXT PRIMARY KEY,
    customer TEXT NOT NULL REFERENCES customers,
    status TEXT NOT NULL,
    address TEXT NOT NULL
);
CREATE TABLE items (
    order_id TEXT NOT NULL REFERENCES orders,
    id TEXT NOT NULL,
    name TEXT NOT NULL,
    cents INTEGER NOT NULL
);
CREATE TABLE refunds (order_id TEXT NOT NULL REFERENCES orders, cents INTEGER NOT NULL, reason TEXT);
CREATE TABLE outbox (key TEXT PRIMARY KEY, email TEXT NOT NULL, text TEXT NOT NULL);
CREATE TABLE operations (key TEXT PRIMARY KEY, result TEXT NOT NULL);

INSERT INTO customers VALUES
    ('c1', 'Asha Rao', 'asha@example.com'),
    ('c2', 'Ben Okafor', 'ben@example.com');
INSERT INTO orders VALUES
    ('1001', 'c1', 'delivered', '4 Mill Lane, Leeds'),
    ('1002', 'c1', 'pending', '4 Mill Lane, Leeds'),
    ('1003', 'c2', 'pending', '19 Quay Street, Bristol');
INSERT INTO items VALUES
    ('1001', 'kettle', 'Steel kettle', 3900),
    ('1001', 'mug', 'Blue mug', 850),
    ('1001', 'mug', 'Blue mug', 850),
    ('1002', 'lamp', 'Desk lamp', 5400),
    ('1003', 'rug', 'Wool rug', 18900);
