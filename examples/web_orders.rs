//! A web handler that locks per order: a double click pays once, and other orders do not wait.
//!
//! Start it with an address to listen on, then send `POST /orders/42/pay`.

use std::collections::HashSet;
use std::env;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::post;
use distlock::{Client, ErrorKind};
use tokio::net::TcpListener;
use tokio::sync::Mutex;

#[derive(Clone)]
struct Shop {
    locks: Client,
    /// Stands for the database that all the servers share.
    paid: Arc<Mutex<HashSet<u64>>>,
}

#[tokio::main]
async fn main() -> Result<()> {
    let address = env::args()
        .nth(1)
        .context("usage: web_orders 127.0.0.1:3000")?;
    let locks = distlock::connect(env::var("DISTLOCK_URL").context("set DISTLOCK_URL")?).await?;
    let shop = Shop {
        locks,
        paid: Arc::default(),
    };

    let listener = TcpListener::bind(address).await?;
    println!("listening on {}", listener.local_addr()?);
    let routes = Router::new().route("/orders/{order}/pay", post(pay));
    Ok(axum::serve(listener, routes.with_state(shop)).await?)
}

async fn pay(State(shop): State<Shop>, Path(order): Path<u64>) -> (StatusCode, &'static str) {
    let lock = shop
        .locks
        .lock(format!("order/{order}"))
        .wait(Duration::from_secs(5));
    let guard = match lock.acquire().await {
        Ok(guard) => guard,
        Err(error) if error.kind() == ErrorKind::TimedOut => return (StatusCode::CONFLICT, "busy"),
        Err(_) => return (StatusCode::SERVICE_UNAVAILABLE, "try again"),
    };
    // A handler is dropped when its caller hangs up, and a payment must not stop midway.
    let payment = tokio::spawn(async move {
        let _guard = guard;
        if shop.paid.lock().await.contains(&order) {
            return "already paid";
        }
        tokio::time::sleep(Duration::from_millis(100)).await; // charging the card
        shop.paid.lock().await.insert(order);
        "paid"
    });
    match payment.await {
        Ok(outcome) => (StatusCode::OK, outcome),
        Err(_) => (StatusCode::INTERNAL_SERVER_ERROR, "failed"),
    }
}
