//! A web service that locks per order: a double click pays once, whichever servers it reaches, and
//! other orders do not wait.
//!
//! Start any number as `web_orders ADDRESS orders.db`, then send `POST /orders/42/pay`. `GET /ready`
//! is the readiness probe. On TERM or Ctrl-C a server finishes its payments, and then exits.
//!
//! The orders are in SQLite, so that this runs anywhere. Use the database that your servers share.

use std::env;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use distlock::{Client, ErrorKind, Hold};
use sqlx::SqlitePool;
use sqlx::sqlite::SqliteConnectOptions;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

type Response = (StatusCode, &'static str);

const TRY_AGAIN: Response = (StatusCode::SERVICE_UNAVAILABLE, "try again");

#[derive(Clone)]
struct Shop {
    locks: Client,
    db: SqlitePool,
    /// Each payment under way has a receiver, so that `main` can wait until there is none.
    payments: watch::Sender<()>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let usage = "usage: web_orders 127.0.0.1:3000 orders.db";
    let (address, file) = env::args().nth(1).zip(env::args().nth(2)).context(usage)?;
    let shop = Shop {
        // The server starts even if the store is down, and says so at /ready.
        locks: distlock::connect_lazy(env::var("DISTLOCK_URL").context("set DISTLOCK_URL")?)?,
        db: open_orders(&file).await?,
        payments: watch::Sender::new(()),
    };
    let routes = Router::new()
        .route("/orders/{order}/pay", post(pay))
        .route("/ready", get(ready))
        .with_state(shop.clone());

    let (listener, stop) = (TcpListener::bind(address).await?, stop_signal()?);
    println!("listening on {}", listener.local_addr()?);
    let server = axum::serve(listener, routes);
    server.with_graceful_shutdown(stop).await?;
    // In this order, because a shutdown takes the locks away from work that is still running.
    shop.payments.closed().await;
    Ok(shop.locks.shutdown().await?)
}

async fn open_orders(file: &str) -> Result<SqlitePool> {
    let options = SqliteConnectOptions::new().filename(file);
    let db = SqlitePool::connect_with(options.create_if_missing(true)).await?;
    let schema = "CREATE TABLE IF NOT EXISTS orders
        (id BIGINT PRIMARY KEY, paid BOOLEAN NOT NULL, fence BIGINT NOT NULL)";
    sqlx::query(schema).execute(&db).await?;
    Ok(db)
}

fn stop_signal() -> Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

async fn ready(State(shop): State<Shop>) -> Response {
    match shop.locks.health().await {
        Ok(()) => (StatusCode::OK, "ready"),
        Err(error) => failed(error.into()),
    }
}

async fn pay(State(shop): State<Shop>, Path(order): Path<i64>) -> Response {
    let lock = shop.locks.lock(format!("order/{order}"));
    let guard = match lock.wait(Duration::from_secs(5)).acquire().await {
        Ok(guard) => guard,
        Err(error) if error.kind() == ErrorKind::TimedOut => return (StatusCode::CONFLICT, "busy"),
        Err(error) => return failed(error.into()),
    };
    // A handler is dropped when its caller hangs up, and a payment must not stop midway.
    let under_way = shop.payments.subscribe();
    let payment = tokio::spawn(async move {
        let response = pay_once(&shop.db, order, &guard).await;
        drop((guard, under_way));
        response.unwrap_or_else(failed)
    });
    payment.await.unwrap_or_else(|panic| failed(panic.into()))
}

async fn pay_once(db: &SqlitePool, order: i64, hold: &Hold) -> Result<Response> {
    // An order's fence is the highest token that has read it. Raising it keeps earlier holders from
    // writing afterwards.
    let read = "INSERT INTO orders VALUES ($1, FALSE, $2)
        ON CONFLICT (id) DO UPDATE SET fence = $2 WHERE orders.fence < $2 RETURNING paid";
    let read = sqlx::query_scalar(read).bind(order);
    let paid: Option<bool> = read.bind(hold.token().get()).fetch_optional(db).await?;
    if paid.context("a later holder has the order")? {
        return Ok((StatusCode::OK, "already paid"));
    }

    // The fence cannot stop a charge, so check that the lock is still held.
    hold.check()?;
    charge_card(order).await;

    // This process may have been paused since that check, so write only if the fence is still ours.
    let write = sqlx::query("UPDATE orders SET paid = TRUE WHERE id = $1 AND fence = $2");
    let written = write.bind(order).bind(hold.token().get()).execute(db);
    let is_written = written.await?.rows_affected() == 1;
    anyhow::ensure!(is_written, "a later holder has the order");
    Ok((StatusCode::OK, "paid"))
}

/// Stands for the payment provider. Give it the order as an idempotency key: if a server dies or is
/// paused here, the next holder charges again.
async fn charge_card(order: i64) {
    println!("charging order {order}");
    tokio::time::sleep(Duration::from_millis(500)).await;
}

fn failed(error: anyhow::Error) -> Response {
    eprintln!("{error:#}");
    TRY_AGAIN
}
