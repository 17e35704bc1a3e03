//! Readers and permits.

use std::cell::Cell;

use crate::kit::*;

cases! {
    each_reader_has_its_own_lease: [Has(Modes)],
    readers_hold_together_and_shut_out_a_writer: [Has(Modes)],
    a_writer_lets_in_the_readers_up_to_the_next_writer: [Has(Modes), Has(Fair)],
    readers_get_in_when_a_waiting_writer_gives_up: [Has(Modes), Has(Fair)],
    a_writer_gets_through_a_stream_of_readers: [Has(Modes), Has(Fair)],
    permits_are_renewed_and_handed_on_one_by_one: [Has(Modes)],
    a_permit_goes_to_the_next_waiter_whichever_is_freed: [Has(Modes), Has(Fair)],
    callers_that_disagree_never_exceed_the_smaller_number: [Has(Modes)],
    different_modes_never_hold_together: [Has(Modes)],
    bad_modes_are_refused_before_anything_is_taken,
    what_a_store_lacks_is_refused_and_the_rest_is_granted,
}

async fn each_reader_has_its_own_lease(cx: Context) -> Result<()> {
    let [a, b, c] = cx.actors().await?;
    let lock = |actor: &Actor| actor.lock("x").shared().ttl(cx.ttl());
    let (silent, renewed) = (take(lock(&a)).await?, take(lock(&b)).await?);
    a.set_severed(true);
    let mut writer = c.enqueue(c.lock("x")).await?;
    sleep_until(cx.after_expiry()).await;
    writer.still_waits()?;
    renewed.release().await?;
    let writer = writer.granted_by(cx.soon()).await?;
    a.set_severed(false);
    succeeds(&writer, &silent)
}

async fn readers_hold_together_and_shut_out_a_writer(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let mut readers =
        try_join_all([&a, &a, &b].map(|actor| take(actor.lock("x").shared()))).await?;
    let holds: Vec<_> = readers.iter().map(Guard::hold).collect();
    while let Some(reader) = readers.pop() {
        busy(b.lock("x")).await?;
        reader.release().await?;
    }
    let writer = take(b.lock("x")).await?;
    holds
        .iter()
        .try_for_each(|reader| succeeds(&writer, reader))?;
    busy(a.lock("x").shared()).await
}

async fn a_writer_lets_in_the_readers_up_to_the_next_writer(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let writer = take(a.lock("x")).await?;
    let first = b.enqueue(b.lock("x").shared()).await?;
    let second = a.enqueue(a.lock("x").shared()).await?;
    let mut next_writer = b.enqueue(b.lock("x")).await?;
    let mut late_reader = a.enqueue(a.lock("x").shared()).await?;
    writer.release().await?;
    let deadline = cx.soon();
    let readers = [
        first.granted_by(deadline).await?,
        second.granted_by(deadline).await?,
    ];
    busy(b.lock("x").shared()).await?;
    for reader in readers.into_iter().rev() {
        linger().await;
        next_writer.still_waits()?;
        reader.release().await?;
    }
    let next_writer = next_writer.granted_by(cx.soon()).await?;
    linger().await;
    late_reader.still_waits()?;
    next_writer.release().await?;
    late_reader.granted_by(cx.soon()).await.map(drop)
}

async fn readers_get_in_when_a_waiting_writer_gives_up(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let reader = take(a.lock("x").shared()).await?;
    let writer = b.enqueue(b.lock("x")).await?;
    let behind = a.enqueue(a.lock("x").shared()).await?;
    drop(writer);
    behind.granted_by(cx.soon()).await.map(drop)?;
    still_holds(&reader).await
}

async fn a_writer_gets_through_a_stream_of_readers(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let mut reader = take(a.lock("x").shared()).await?;
    let writer = Waiter::start(b.lock("x"));
    // Each reader leaves only once the next is in, so the lock is never free by luck.
    let stream = async {
        while let Some(next) = a.lock("x").shared().try_acquire().await? {
            std::mem::replace(&mut reader, next).release().await?;
            sleep(Duration::from_millis(5)).await;
        }
        anyhow::Ok(())
    };
    within(LONG, "the writer to stop the stream", stream).await??;
    let last = reader.hold();
    reader.release().await?;
    succeeds(&*writer.granted_by(cx.soon()).await?, &last)
}

async fn permits_are_renewed_and_handed_on_one_by_one(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let permit = |actor: &Actor| actor.lock("x").permits(3).ttl(cx.ttl());
    let mut held = try_join_all([&a, &a, &b].map(|actor| take(permit(actor)))).await?;
    sleep(2 * cx.ttl()).await;
    for _ in 0..3 {
        let fourth = busy(permit(&b)).await;
        // Tells a permit that lapsed from one too many.
        for guard in &held {
            guard.check().context("a permit was not kept")?;
        }
        fourth?;
        held.remove(0).release().await?;
        held.push(take(permit(&b)).await?);
    }
    busy(permit(&a)).await
}

async fn a_permit_goes_to_the_next_waiter_whichever_is_freed(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let mut held = try_join_all((0..3).map(|_| take(a.lock("x").permits(3)))).await?;
    held.sort_by_key(|guard| guard.token());
    let mut queue = Vec::new();
    for _ in 0..4 {
        queue.push(b.enqueue(b.lock("x").permits(3)).await?);
    }
    for freed in [0, 2, 1, 0] {
        held.remove(freed).release().await?;
        held.push(queue.remove(0).granted_by(cx.soon()).await?);
        linger().await;
        queue.iter_mut().try_for_each(Waiter::still_waits)?;
    }
    Ok(())
}

async fn callers_that_disagree_never_exceed_the_smaller_number(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let (of_two, of_five) = (Cell::new(0), Cell::new(0));
    let work = async |(actor, permits, inside): (&Actor, u32, &Cell<u32>)| {
        for _ in 0..4 {
            let guard = actor.lock("x").permits(permits).acquire().await?;
            inside.set(inside.get() + 1);
            let (all, most) = (
                of_two.get() + of_five.get(),
                if of_two.get() > 0 { 2 } else { 5 },
            );
            ensure!(all <= most, "{all} hold together, where one allows {most}");
            sleep(Duration::from_millis(20)).await;
            inside.set(inside.get() - 1);
            guard.release().await?;
        }
        Ok(())
    };
    let callers = [(&a, 2, &of_two), (&b, 5, &of_five)].repeat(4);
    within(
        LONG,
        "every turn",
        try_join_all(callers.into_iter().map(work)),
    )
    .await?
    .map(drop)
}

async fn different_modes_never_hold_together(cx: Context) -> Result<()> {
    let [a, b] = cx.actors().await?;
    let modes = [
        Mode::Exclusive,
        Mode::Shared,
        Mode::Permits(1),
        Mode::Permits(2),
        Mode::Permits(u32::MAX),
    ];
    for held in modes {
        let guard = take(in_mode(a.lock("x"), held)).await?;
        for other in modes {
            let lock = in_mode(b.lock("x"), other);
            let together = other == held && held.capacity() > 1;
            let checked = if together {
                cycle(lock).await.map(drop)
            } else {
                busy(lock).await
            };
            checked.with_context(|| format!("{other} beside {held}"))?;
        }
        guard.release().await?;
    }
    Ok(())
}

async fn bad_modes_are_refused_before_anything_is_taken(cx: Context) -> Result<()> {
    let a = cx.actor().await?;
    for (what, lock) in [
        ("zero permits", a.lock("x").permits(0)),
        ("shared with permits", a.lock("x").shared().permits(2)),
        (
            "a ttl with a fixed lease",
            a.lock("x").ttl(LONG).lease(LONG),
        ),
        (
            "a minimum above the maximum",
            a.lock("x").at_least(2 * LONG).at_most(LONG),
        ),
        ("an empty list of names", a.lock_all([""; 0])),
        ("a repeated name", a.lock_all(["x", "y", "x"])),
        ("a bad name in a list", a.lock_all(["x", ""])),
        ("a label with an escape", a.lock("x").label("\x1b[2J")),
    ] {
        refused(Invalid, what, lock.try_acquire().await)?;
    }
    ensure!(
        a.seen().acquires == 0,
        "a refused request reached the store"
    );
    Ok(())
}

async fn what_a_store_lacks_is_refused_and_the_rest_is_granted(cx: Context) -> Result<()> {
    let (a, limits) = (cx.actor().await?, cx.limits());
    for (what, offered, lock) in [
        ("a shared lock", limits.all_modes, a.lock("x").shared()),
        ("a permit", limits.all_modes, a.lock("y").permits(2)),
        (
            "a minimum hold",
            limits.min_hold,
            a.lock("z").at_least(Duration::from_millis(1)),
        ),
    ] {
        if offered {
            cycle(lock).await.context(what)?;
        } else {
            refused(Unsupported, what, lock.try_acquire().await)?;
        }
    }
    Ok(())
}
