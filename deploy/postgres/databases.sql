-- Run by psql on the first start. Neither role is a superuser, or can enter the other's databases.
\getenv store_password STORE_DB_PASSWORD
\getenv temporal_password TEMPORAL_DB_PASSWORD

CREATE ROLE handrail LOGIN PASSWORD :'store_password';
CREATE DATABASE handrail OWNER handrail;

CREATE ROLE temporal LOGIN PASSWORD :'temporal_password';
CREATE DATABASE temporal OWNER temporal;
CREATE DATABASE temporal_visibility OWNER temporal;

REVOKE CONNECT ON DATABASE handrail, temporal, temporal_visibility FROM PUBLIC;
