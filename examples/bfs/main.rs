//! A breadth-first search over a graph in a file, with a tenth of its edges in GPU memory. It can
//! save each vertex's level, as an `i32`.

mod csr;

use std::{env, error::Error, fs, process::ExitCode};

use nvm_gpu::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg, sys};
use zerocopy::IntoBytes;

const SOURCE: &str = concat!(
    include_str!("search.cuh"),
    r#"
extern "C" __global__ void step(nvm::Array<unsigned> edges, const nvm_u64* offsets, int* levels,
                                int* grew, unsigned vertices, int level) {
    const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
    expand(edges, {offsets, levels, grew, vertices, level}, thread, vertices);
}"#
);

fn run(arguments: &[String]) -> Result<(), Box<dyn Error>> {
    let ([path] | [path, _]) = arguments else { return Err("usage: bfs GRAPH [LEVELS]".into()) };
    let drive = nvm_gpu::Drive::open(path)?;
    let graph = csr::Csr::read(&drive)?;

    // SAFETY: it only loads NVIDIA's driver, without which cudarc would panic.
    if !unsafe { sys::is_culib_present() } {
        return Err("NVIDIA's driver (libcuda.so.1) is not installed".into());
    }
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let kernel = nvm_gpu::compile(&context, SOURCE)?.load_function("step")?;
    let offsets = stream.clone_htod(&graph.offsets)?;
    let mut levels = stream.clone_htod(&graph.first_levels())?;

    let mut queues = drive.queues(&stream)?;
    let edges = nvm_gpu::ArrayOptions::new(graph.cache_bytes())
        .offset(graph.edges.start)
        .size(graph.edges.end - graph.edges.start)
        .create(&queues)?;
    let vertices = graph.vertices();
    let grid_dim = (vertices.div_ceil(128), 1, 1);
    let config = LaunchConfig { grid_dim, block_dim: (128, 1, 1), shared_mem_bytes: 0 };
    for level in 0i32.. {
        let mut grew = stream.alloc_zeros::<i32>(1)?;
        queues.scope(|scope| {
            let edges = scope.array(&edges)?;
            let mut launch = stream.launch_builder(&kernel);
            launch.arg(&edges).arg(&offsets).arg(&mut levels).arg(&mut grew);
            // SAFETY: these are the kernel's parameters.
            unsafe { launch.arg(&vertices).arg(&level).launch(config) }?;
            Ok::<_, Box<dyn Error>>(())
        })?;
        if stream.clone_dtoh(&grew)? == [0] {
            break;
        }
    }

    let levels = stream.clone_dtoh(&levels)?;
    let reached = levels.iter().filter(|&&level| level >= 0).count();
    println!("reached {reached} of {vertices} vertices; {:?}", edges.counts()?);
    if let Some(output) = arguments.get(1) {
        fs::write(output, levels.as_bytes())
            .map_err(|why| format!("cannot write {output}: {why}"))?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&env::args().skip(1).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}
